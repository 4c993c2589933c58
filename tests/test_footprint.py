"""What an install downloads, and what a site that reads only tables loads."""

import json
import os
import shutil
import subprocess
import sys
import threading
import zipfile
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from harness import table_data

SCRIPT = Path(__file__).parents[1] / "deploy/cpu-torch"
READ_TABLES = """
import json, sys
from pathlib import Path
import fedward_client.cli, fedward_client.service
from fedward.inputs.check import check_data
from fedward.inputs.modalities import read_labels, read_modality
from fedward.study.load import load_study
from fedward.study.mapping import Mapping

study, data = load_study(sys.argv[1]), Path(sys.argv[2])
check_data(study, data, Mapping())
read_modality(study, "left", data, Mapping()).samples(read_labels(study, data, Mapping()).frame, data, None)
print(json.dumps(list(sys.modules)))
"""


def test_a_site_of_tables_imports_no_library_for_pictures_or_text(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", READ_TABLES, *table_data(tmp_path, 30)], capture_output=True, check=True
    )
    heavy = {"PIL", "cv2", "timm", "torchvision", "pydicom", "tokenizers", "transformers", "nltk", "gensim"}
    assert not heavy & set(json.loads(done.stdout))


@pytest.fixture
def index(tmp_path):
    """A package index on loopback, whose /cpu has empty stand-ins for torch's CPU build."""
    for name in ("torch", "torchvision"):
        (folder := tmp_path / "index/cpu" / name).mkdir(parents=True)
        with zipfile.ZipFile(folder / f"{name}-1.0+cpu-py3-none-any.whl", "w") as wheel:
            about = f"{name}-1.0+cpu.dist-info"
            wheel.writestr(f"{about}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1.0+cpu\n")
            wheel.writestr(f"{about}/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
            wheel.writestr(f"{about}/RECORD", "")
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path / "index")) as http:
        threading.Thread(target=http.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{http.server_port}"
        http.shutdown()


@pytest.mark.parametrize(("path", "installed"), [("cpu", 2), ("absent", 0)])
def test_the_cpu_build_is_taken_where_its_index_has_it_and_its_absence_is_no_error(index, tmp_path, path, installed):
    (tmp_path / "constraints.txt").write_text("torch==1.0\ntorchvision==1.0\n")
    settings = {
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_TARGET": str(tmp_path / "target"),
        "PIP_DISABLE_PIP_VERSION_CHECK": "1",
    }
    env = settings | {"PATH": os.environ["PATH"], "TORCH_INDEX": f"{index}/{path}"}
    done = subprocess.run([SCRIPT, sys.executable], cwd=tmp_path, env=env, capture_output=True, text=True, check=True)
    assert len(list(tmp_path.glob("target/*+cpu.dist-info"))) == installed
    assert ("pip's own index" in done.stdout) == (not installed)


def test_a_machine_with_a_card_keeps_the_cuda_build(tmp_path):
    (tmp_path / "nvidia-smi").symlink_to(shutil.which("true"))
    env = {"PATH": f"{tmp_path}:{os.environ['PATH']}"}
    assert not subprocess.run([SCRIPT, "echo"], env=env, capture_output=True, check=True).stdout
