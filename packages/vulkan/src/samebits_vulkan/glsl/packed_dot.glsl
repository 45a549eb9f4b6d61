// The dot product of four signed bytes. The including shader enables GL_EXT_integer_dot_product.

int dot4(uint a, uint b, int sum) { return sum + dotPacked4x8EXT(int(a), int(b)); }
