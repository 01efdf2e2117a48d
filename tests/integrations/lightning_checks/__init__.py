"""What the ranks of test_lightning.py run. Only they import Lightning."""
