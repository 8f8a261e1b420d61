extends: release
name: ember
