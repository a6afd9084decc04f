# The default model and optimizer on the three labelled corpora, with batches that suit a CPU.
task:
  _name: multimodal_pretraining
  audio:
    data: ${oc.env:CORPORA}/digits
    max_tokens: 128000
  image:
    data: ${oc.env:CORPORA}/fashion/fashion-mnist-10k.zip
    input_size: 28
    batch_size: 32
  text:
    data: ${oc.env:CORPORA}/text/banking77
    label_column: category
    max_tokens: 1024
  mix:
    weights: {audio: 2, image: 1, text: 1}

model:
  modalities:
    image:
      patch_size: 4  # The images are 28 pixels wide.

optimization:
  max_update: 1200

dataset:
  disable_validation: true

checkpoint:
  save_interval: 0
