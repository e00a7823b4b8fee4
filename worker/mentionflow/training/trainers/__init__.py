"""One trainer for each model component and tagger engine."""
