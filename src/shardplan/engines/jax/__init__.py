"""Plans applied to JAX functions, and written as partition specs."""
