#!/usr/bin/env python3
"""`slime-router export`, for those who look for a script. It takes the same flags."""

import sys

from slime_router.cli import main

if __name__ == "__main__":
    sys.argv.insert(1, "export")
    main()
