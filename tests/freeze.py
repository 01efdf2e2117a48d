"""The last import of the server that ranks fork from."""

import gc

gc.freeze()  # or each rank's collections would walk all the other imports, and copy their pages
