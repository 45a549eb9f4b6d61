"""The default runtime, over the `vulkan` binding."""
