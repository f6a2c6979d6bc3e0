from mmproj.cli import program

program()
