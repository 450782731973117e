"""Reading the source of a function, and compiling it into statements that can be run one by one."""
