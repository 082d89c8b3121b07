"""JAX functions, through their jaxprs."""
