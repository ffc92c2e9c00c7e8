"""What `batchwire.hf` is made of. Nothing else imports this package, since it loads torch.

`inputs` turns a batch into a model's arguments, in the form that `model` finds that the model needs. `losses`
weighs each batch's loss in training, and `evaluation` counts each row once. `checkpoints` saves and resumes.
`loops` does for a training loop of the user's own what those do for `Trainer`.
"""
