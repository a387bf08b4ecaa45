#!/usr/bin/env bash
# Run an agent's command in bubblewrap:   --agent './sandbox.sh python3 agent.py'
#
# The command sees the system's programs, the episode's folder as /work, and the scripts that it names. It sees no other
# file, process or variable. It has the host's network, so give the router --admin-key, and the workers a key too.
set -euo pipefail

options=(--unshare-all --share-net --die-with-parent --new-session --cap-drop ALL --proc /proc --dev /dev --tmpfs /tmp)
for path in /usr /bin /lib /lib64 /etc/alternatives /etc/hosts /etc/resolv.conf /etc/ssl; do
  options+=(--ro-bind-try "$path" "$path")
done
for word in "$@"; do # The runner has given the scripts their full paths.
  [[ $word != /* || ! -f $word ]] || options+=(--ro-bind "$word" "$word")
done
options+=(--bind "$PWD" /work --chdir /work)

variables=(PATH=/usr/bin:/bin HOME=/work)
for name in "${!TASK_@}" OPENAI_BASE_URL OPENAI_API_KEY ANTHROPIC_BASE_URL ANTHROPIC_API_KEY; do
  variables+=("$name=${!name}")
done
exec env -i "${variables[@]}" "$(command -v bwrap)" "${options[@]}" "$@"
