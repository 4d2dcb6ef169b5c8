kind: tinker
