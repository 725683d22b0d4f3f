# FORWARD: use nbpkg.profiling.flops.may_do_matmuls
from nbpkg.profiling.flops import may_do_matmuls

may_do_products = may_do_matmuls
