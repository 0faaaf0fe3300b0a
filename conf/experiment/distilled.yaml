# @package _global_
# Not in the paper: instead of Eqs. 5 and 7, the student is distilled from the video model's output on real clips.
name: distilled
student: true
loss: {adversarial: 0, reproduce_student: 0, distillation: 4.0}
