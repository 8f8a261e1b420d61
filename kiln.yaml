extends: debian
name: ember
