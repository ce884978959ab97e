"""Writing the files of other tools, from what a launch would do or has done."""
