"""Shows what is inside a program: as data, as text, and as a web page."""

from ptec.report.description import Notes, describe
from ptec.report.page import html
from ptec.report.plain import summary, text

__all__ = ["Notes", "describe", "html", "summary", "text"]
