import os
import shutil

import pytest
from engine import IMAGE, PROJECT, ROOT, docker, run


@pytest.fixture(scope="session")
def settings():
    """Compose's environment, once the image is built. With debootstrap at hand, no image is pulled."""
    env = {"COMPOSE_PROJECT_NAME": PROJECT, "FEDWARD_IMAGE": IMAGE, "STUDY": "", "ROUNDS": "", "PATIENTS": ""}
    made = [IMAGE]
    try:
        if "BASE" not in os.environ and os.geteuid() == 0 and all(map(shutil.which, ("debootstrap", "micromamba"))):
            made.append(env.setdefault("BASE", f"{PROJECT}-base:latest"))
            run(ROOT / "tests/compose/make-base", env["BASE"])
        env["COMPOSE_FILE"] = "docker-compose.yml" + ":deploy/mirror.yml" * ("BASE" in os.environ | env)
        docker("compose", "build", cwd=ROOT, env=env)
        yield env
    finally:
        docker("rmi", "--force", *made)


@pytest.fixture(scope="session")
def image(settings):
    return IMAGE
