- id: whyoom
  name: whyoom check
  description: Find PyTorch memory leaks in source code
  entry: whyoom check
  language: python
  types_or: [python, jupyter]
  require_serial: true
