services:
  worker:
    image: schedhost-sshd:${SCHEDHOST_IMAGE_TAG}
    # PyTorch's data loaders outgrow Docker's 64 MB.
    shm_size: 2gb
