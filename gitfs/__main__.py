from gitfs.cli import main

main()
