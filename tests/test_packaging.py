import shutil
import subprocess
import sys
import zipfile

import pytest
from runs import TESTS, pretrain_arguments, saved_steps

pytestmark = pytest.mark.slow

FROM_THE_WHEEL = """import sys, rtd_jax.cli, rtd_jax.config.recipes
assert str(rtd_jax.config.recipes._CONFIGS).startswith(sys.argv[1])
status = rtd_jax.cli.main(sys.argv[2:])
assert not {"torch", "transformers", "tensorflow"} & set(sys.modules)
sys.exit(status)"""


def test_the_wheel_holds_every_file_and_pre_trains_outside_the_checkout(tmp_path, text_file):
    source, site = tmp_path / "source", tmp_path / "site"
    for name in ("rtd_jax", "configs"):
        shutil.copytree(TESTS.parent / name, source / name, ignore=shutil.ignore_patterns("*.pyc"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(TESTS.parent / name, source)
    files = [
        path.relative_to(source).as_posix() for path in source.glob("*/**/*") if path.is_file()
    ]
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path]
    subprocess.run([*build, source], check=True, capture_output=True, cwd=tmp_path)

    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(site)
        assert {name.replace("configs/", "rtd_jax/configs/") for name in files} <= set(
            wheel.namelist()
        )
    arguments = pretrain_arguments(text_file, tmp_path / "run")
    subprocess.run([sys.executable, "-c", FROM_THE_WHEEL, site, *arguments], check=True, cwd=site)
    assert saved_steps(tmp_path / "run") == [10, 20]
