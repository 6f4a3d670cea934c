"""Random calls of `einfold.contract`, in bulk, with every byte checked. See README.md."""
