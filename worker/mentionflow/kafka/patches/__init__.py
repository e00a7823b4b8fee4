"""Every use of a private part of aiokafka, kafka-python and Faust. Check each module before changing its pin."""
