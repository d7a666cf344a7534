"""`rl ui`: a page on this machine, over the jobs and their run folders."""
