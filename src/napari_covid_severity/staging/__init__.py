"""Disease staging from deep and texture features of the lungs. Only `densenet` imports torch."""
