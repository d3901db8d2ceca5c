"""A module for each format of file. The registry imports them all, so none may import torch until it reads."""
