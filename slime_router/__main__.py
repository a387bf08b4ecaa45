from slime_router.cli import main

main()
