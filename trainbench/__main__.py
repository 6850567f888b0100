from trainbench.cli import main

main()
