"""A trainer opens a session, hands its key to an agent that it need not trust, and rewards what the agent did.

python examples/trainer_session.py http://127.0.0.1:30000
"""

import os
import subprocess
import sys
from pathlib import Path

from slime_router import Client

with (
    Client(sys.argv[1], api_key=os.environ.get("SLIME_ROUTER_ADMIN_KEY")) as client,
    client.session(sampling_params={"temperature": 1.0}, history="append") as session,
):
    # This is all that the agent gets. The key lets it generate in this session, and nothing else.
    environment = {"OPENAI_BASE_URL": f"{client.url}/v1", "OPENAI_API_KEY": session.key}
    command = [sys.executable, Path(__file__).with_name("agent.py")]
    agent = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True)
    if agent.returncode:
        session.fail()  # If the model's last reply was to blame, the episode trains with a low reward.
    else:
        session.reward(float("snow" in agent.stdout.lower()))
    for row in client.trajectories(session_id=session.id):
        print(f"reward {row['reward']}: {sum(row['loss_mask'])} of {len(row['tokens'])} tokens train")
