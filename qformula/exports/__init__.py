"""Results as files: tables for a manuscript, JSON for other programs, and a whole report."""

from qformula.exports.page import write_report
from qformula.exports.strict_json import as_json
from qformula.exports.tables import FORMATS, export

__all__ = ["FORMATS", "as_json", "export", "write_report"]
