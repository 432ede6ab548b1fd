"""Run a compiled job on this rank: rewrite its plan, bind it, and generate Python."""
