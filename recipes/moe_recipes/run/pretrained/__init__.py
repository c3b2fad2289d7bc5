"""`model.from_checkpoint`: a run that takes its model from `train.init_from`."""
