# @package _global_
# The teacher only. data.real, if set, is used only for validation.
name: synatm
student: false
