# Section 3.1
_target_: torch.optim.Adam
