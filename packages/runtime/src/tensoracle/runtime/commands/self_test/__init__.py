"""`tensoracle doctor --self-test`: small engines, from their build to their answers."""
