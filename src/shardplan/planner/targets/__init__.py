"""What each engine can run, as masks on options. `find` lists the engines."""
