# Not in the paper: Adam with each weight matrix's update orthogonalized, as in Muon, and a weight decay of 0.05.
_target_: realatm.training.optimizer.OrthogonalAdam
