"""The Faust worker: its lifecycle, agents, routing and offset commits, and reprocessing."""
