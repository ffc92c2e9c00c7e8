"""What `batchwire.hf` is made of. Nothing else imports this package, since it loads torch.

`inputs` turns a batch into a model's arguments, and `model` finds the form that they must have. `losses`
weighs each batch's loss in training, and `evaluation` counts each row once. `checkpoints` saves and resumes.
`loops` does for a training loop of the user's own what those do for `Trainer`, and `trl` lets TRL's trainers
take loaders.
"""
