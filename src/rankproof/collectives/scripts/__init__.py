"""Stand-alone programs that show a finding with the framework alone."""
