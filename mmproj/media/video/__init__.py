"""Videos and animations: which frames they show, and when."""
