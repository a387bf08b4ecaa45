"""Prints the reward: 1 if the last reply has the answer."""

import json
import os
import re
from pathlib import Path

task = json.loads(Path(os.environ["TASK_FILE"]).read_text())
messages = json.loads(Path(os.environ["TRANSCRIPT_FILE"]).read_text())["messages"]
print(int(task["answer"] in re.findall(r"\d+", messages[-1]["content"])))
