import runpy
from pathlib import Path


def test_the_page_of_operators_is_current():
    generator = runpy.run_path(str(Path(__file__).parents[2] / "docs" / "generate_operators.py"))
    stored = generator["PAGE"].read_text(encoding="utf-8")
    assert stored == generator["current_page"](), "Run `python docs/generate_operators.py`."
