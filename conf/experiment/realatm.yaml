# @package _global_
# The paper's teacher and student. The default of every config group has the paper's values.
name: realatm
student: true
