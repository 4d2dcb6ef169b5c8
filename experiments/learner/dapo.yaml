# DAPO, with two updates on each batch so that its clipping has an effect.
loss: dapo
epochs: 2
