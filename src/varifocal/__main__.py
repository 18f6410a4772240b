from varifocal.cli import main

main()
