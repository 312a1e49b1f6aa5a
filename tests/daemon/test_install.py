"""What pip installs works outside the checkout."""

import os
import site
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[2]


@pytest.mark.skipif(not (CHECKOUT / ".git").exists(), reason="needs a git checkout")
def test_a_wheel_built_from_the_git_url(folder, host):
    def run(*command, **options):
        result = subprocess.run(command, cwd=folder, capture_output=True, text=True, **options)
        assert result.returncode == 0, result.stderr
        return result.stdout

    pip = (sys.executable, "-m", "pip")
    run(*pip, "wheel", "--no-deps", "--no-build-isolation", f"git+file://{CHECKOUT}")
    run(sys.executable, "-m", "venv", "--without-pip", "env")
    run(*pip, "--python", "env/bin/python", "install", "--no-deps", *folder.glob("*.whl"))
    # The dependencies are borrowed, without the hook through which the checkout is installed.
    # They come last, since the checkout's version is among them.
    (own,) = folder.glob("env/lib/*/site-packages")
    env = os.environ | {"PYTHONPATH": f"{own}:{site.getsitepackages()[0]}"}
    where = run("env/bin/python", "-c", "import devwarden.workers as w; print(w.__file__)", env=env)
    assert where.startswith(str(folder))
    commit = run("git", "-C", CHECKOUT, "rev-parse", "HEAD")[:7]
    assert run("env/bin/devwarden", "--version", env=env).endswith(f".g{commit}\n")
    host.add_hca("mlx5_0", "0000:10:00.0")
    host.add_cpus(4)
    assert "Done." in run("env/bin/devwarden", "try", "--host-root", host.root, env=env)
    packages = {
        path.parent.relative_to(CHECKOUT) for path in CHECKOUT.glob("[psw]*/**/__init__.py")
    }
    installed = Path(where).parents[1]
    assert [package for package in packages if not (installed / package).is_dir()] == []
