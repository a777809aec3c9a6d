import json
import subprocess
import sys
import tomllib
import zipfile
from pathlib import Path

from tests.harness import gpuplan

ROOT = Path(__file__).parents[2]
COMPILED = (".pyc", ".nbi", ".nbc")
# What Typer itself loads to print help.
LIGHT = {
    *("typer", "annotated_doc", "shellingham", "typing_extensions"),
    *("rich", "attr", "markdown_it", "mdurl", "pygments"),
    *("pydantic", "pydantic_core", "annotated_types", "typing_inspection"),
}
LIBRARIES_AFTER_EVERY_HELP = """
import json, sys
at_start = set(sys.modules)
from typer.main import get_command
from gpuplan.cli.app import app
for command in [[], *([name] for name in get_command(app).commands)]:
    assert app([*command, "--help"], standalone_mode=False) == 0
loaded = (sys.modules[name] for name in set(sys.modules) - at_start)
installed = {m.__name__ for m in loaded if "site-packages" in (getattr(m, "__file__", None) or "")}
print(json.dumps([name.partition(".")[0] for name in installed]))
"""


def test_the_wheel_holds_every_template_asset_and_migration(tmp_path):
    build = [Path(sys.executable).with_name("uv"), "build", "--wheel", "--out-dir", tmp_path]
    subprocess.run(build, cwd=ROOT, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        packed = set(wheel.namelist())
    files = (path for path in (ROOT / "src/gpuplan").rglob("*") if path.is_file())
    needed = {path.relative_to(ROOT / "src").as_posix() for path in files if path.suffix not in COMPILED}
    assert {".html", ".css", ".js", ".jinja", ".yaml"} <= {Path(name).suffix for name in needed}
    assert needed - packed == set()


def test_no_help_imports_a_heavy_library():
    printed = subprocess.check_output([sys.executable, "-c", LIBRARIES_AFTER_EVERY_HELP], text=True)
    libraries = set(json.loads(printed.splitlines()[-1]))
    assert "typer" in libraries
    assert libraries - LIGHT - {"gpuplan"} == set()


def test_the_version_is_the_projects(tmp_path):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert gpuplan(tmp_path, "--version").stdout == f"gpuplan {version}\n"
