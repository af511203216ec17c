"""The topology as Faust agents, one for each stage."""
