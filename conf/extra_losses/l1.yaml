# Not in the paper: the mean absolute error, logged as teacher/l1.
l1:
  _target_: torch.nn.L1Loss
  weight: 0.05         # of the teacher's term, whose reference is the ground truth
  student_weight: 0.0  # of the student's term, whose reference is the real input
