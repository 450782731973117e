"""Getting an ExportedProgram: from a module, or from a `.pt2` file."""
