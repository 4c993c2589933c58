"""What a run of a study does. Its id says which, so the ledger, the history and every request say it too."""

from typing import Final, Literal, get_args

Task = Literal["train", "describe", "validate"]
TASKS: tuple[Task, ...] = get_args(Task)
TRAIN: Final = "train"
DESCRIBE: Final = "describe"
VALIDATE: Final = "validate"


def prefix_of(task: Task) -> str:
    return "" if task == TRAIN else f"{task}-"


def task_of(run_id: str) -> Task:
    return next((task for task in TASKS if task != TRAIN and run_id.startswith(prefix_of(task))), TRAIN)
